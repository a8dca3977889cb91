"""How easily a thief could notice a mark."""
