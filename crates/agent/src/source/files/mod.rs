//! Sources that read files and programs.

use crate::{Kind, Source};

pub(super) fn kinds() -> Vec<Kind<Box<dyn Source>>> {
    vec![]
}
