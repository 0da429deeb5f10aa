"""The optimizer's update and clipping, written so that a program can hold them."""
