"""Tables, plots, drawn matches and the HTML page."""
