"""The front end for Fabric."""
