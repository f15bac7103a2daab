from acatool.reports.summary import command as command  # SHIM
