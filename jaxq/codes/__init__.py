"""Number formats, and the ways between numbers, codes and packed bits."""
