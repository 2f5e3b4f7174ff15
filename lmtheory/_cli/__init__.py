"""The commands and the HTML report. No mathematics lives here."""
