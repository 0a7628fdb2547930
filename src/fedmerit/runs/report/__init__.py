"""The HTML report and the words of the closing summary, from results alone."""
