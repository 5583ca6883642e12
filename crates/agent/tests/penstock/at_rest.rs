//! Tests of at_rest.
