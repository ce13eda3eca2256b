"""A notebook's Markdown and outputs as HTML that runs no foreign script and asks no server for anything."""
