"""The stages that turn the documents' scores into maps, and then test, compare and describe the maps."""
