"""A frozen backbone's features, and what is found from them: a linear head, copies and doubtful labels."""
