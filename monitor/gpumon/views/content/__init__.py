"""Format-independent view content, shared by the dashboard, the HTML page and the Markdown report."""
