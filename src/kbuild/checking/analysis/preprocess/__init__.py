"""Source to live text: directives, macros, and what is predefined."""
