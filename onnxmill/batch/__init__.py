"""Batch jobs: prompt files in, a resumable job folder out."""
