"""Figures and the HTML report. They read summaries, and know nothing about engines."""
