"""`--emit so`: shared libraries, and the folder that holds them."""
