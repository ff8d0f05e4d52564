"""One function per data set: from a folder to a `Source`. Data is read in place and never modified."""
