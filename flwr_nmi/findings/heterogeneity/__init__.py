"""How far the clients' label mixes lie apart, read from their models' outputs."""
