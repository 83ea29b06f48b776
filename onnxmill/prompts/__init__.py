"""From files to requests, for jobs, calibration and the gate."""
