"""How far the clients' data differs: the band, and the label skew that it rests on."""
