"""The running operator: event -> Store -> feature -> writer."""
