"""Every option and setting, declared once, and the named recipes."""
