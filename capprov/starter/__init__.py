"""`capprov init`: a first study, fitted to the files of its user."""
