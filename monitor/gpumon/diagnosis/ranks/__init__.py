"""Diagnoses that compare the ranks of a distributed job."""
