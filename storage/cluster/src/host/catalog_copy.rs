//! A node's copy of the catalog on disk, from which it starts before any other node answers.
//!
//! The file is a whole catalog followed by deltas, so a change costs what it changed. It is written
//! anew once the deltas outweigh the catalog. A delta that a crash has torn was never acted on, and
//! is ignored.

use crate::catalog::{self, Catalog, CatalogDelta, Position};
use crate::error::Result;
use crate::record;

/// What to do to the file.
pub(super) enum Write {
    Replace(Vec<u8>),
    Append(Vec<u8>),
}

/// What this process has written to the file.
#[derive(Default)]
pub(super) struct CatalogCopy {
    position: Option<Position>,
    /// How many more bytes of deltas may be appended.
    allowance: usize,
}

impl CatalogCopy {
    pub fn decode(bytes: &[u8]) -> Result<Catalog> {
        let (catalog, mut rest) = record::unwrap_first(bytes)?;
        let mut catalog = catalog::upgrade(catalog);
        while let Ok((delta, after)) = record::unwrap_first::<CatalogDelta>(rest) {
            catalog = delta.apply(&catalog).unwrap_or(catalog);
            rest = after;
        }
        Ok(catalog)
    }

    /// The write that brings the file up to `catalog`.
    pub fn advance(&mut self, catalog: &Catalog) -> Result<Write> {
        let known = self.position.replace(Position::of(catalog));
        // A new cluster's first catalog has no log index yet, which a delta needs.
        if let Some(known) = known.filter(|known| known.version > 0) {
            let delta = record::wrap(&CatalogDelta::new(catalog, known))?;
            if let Some(left) = self.allowance.checked_sub(delta.len()) {
                self.allowance = left;
                return Ok(Write::Append(delta.into()));
            }
        }
        let whole = record::wrap(catalog)?;
        self.allowance = whole.len();
        Ok(Write::Replace(whole.into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::catalog::Change;

    #[test]
    fn the_copy_follows_each_change_and_a_torn_delta_leaves_the_one_before() {
        let mut catalog = Catalog::first("node".into(), None, 1, 1).unwrap();
        let (mut copy, mut file, mut appends) = (CatalogCopy::default(), Vec::new(), 0);
        for count in 1..=100 {
            let name = format!("a.c{count}").parse().unwrap();
            catalog.apply(Change::CreateCollection { name, spec: None }).unwrap();
            match copy.advance(&catalog).unwrap() {
                Write::Replace(whole) => file = whole,
                Write::Append(delta) => {
                    file.extend(delta);
                    appends += 1;
                    let torn = CatalogCopy::decode(&file[..file.len() - 1]).unwrap();
                    assert_eq!(torn.collections.len(), count - 1);
                }
            }
            assert_eq!(CatalogCopy::decode(&file).unwrap().collections.len(), count);
        }
        assert!(appends > 70, "{appends}");
    }
}
