//! Stages that look at a row's neighbours.

use super::parse::Parser;

pub(super) const STAGES: &[(&str, Parser)] = &[];
