"""Ranks as Ray actors, led by one driver. Ray places and watches them; rows travel over TCP."""
