"""The built-in example: a synthetic study with a known answer."""
