"""`report.html`: a single page that needs no JavaScript and no network."""
