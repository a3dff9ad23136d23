"""Commands for the cluster's admin that span features: doctor, pause, resume and uninstall."""
