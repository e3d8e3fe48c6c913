"""Keeps ranks from each writing the same rows, when a sink lacks `engine=`."""
