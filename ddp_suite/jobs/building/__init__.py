"""From a config's sections to checked objects."""
