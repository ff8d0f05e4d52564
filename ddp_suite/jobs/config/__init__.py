"""From a command line and config files to one plain, resolved dictionary."""
