"""Sending run and sweep folders to MLflow. Only `sender` imports it."""
