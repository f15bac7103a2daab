from acatool.reports.report import audit_page as audit_page  # SHIM
