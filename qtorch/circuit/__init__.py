"""What users write: circuits, parameters, observables and measurements."""
