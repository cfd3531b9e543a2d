//! Measures a Parquet footer, which is a struct in Thrift's compact protocol.
//!
//! The library recurses on a schema's groups, and allocates for the counts that a footer states.
//! Neither a stack overflow nor a failed allocation can be caught, so both are ruled out first.

/// The types of the compact protocol.
const STOP: u8 = 0;
const TRUE: u8 = 1;
const FALSE: u8 = 2;
const BYTE: u8 = 3;
const I16: u8 = 4;
const I32: u8 = 5;
const I64: u8 = 6;
const DOUBLE: u8 = 7;
const BINARY: u8 = 8;
const LIST: u8 = 9;
const STRUCT: u8 = 12;

/// The ids of `FileMetaData.schema` and `SchemaElement.num_children`.
const SCHEMA: i64 = 2;
const NUM_CHILDREN: i64 = 5;
/// Parquet's own structs nest about half as deep.
const MAX_LEVELS: usize = 16;

/// How deep the schema's groups nest. `None` if the footer states more than it holds.
pub(super) fn schema_depth(footer: &[u8]) -> Option<usize> {
    let mut depth = 0;
    Input(footer).fields(|input, id, kind| match (id, kind) {
        (SCHEMA, LIST) => input.schema().map(|found| depth = depth.max(found)),
        (SCHEMA, _) => None,
        _ => input.skip(kind, MAX_LEVELS),
    })?;
    Some(depth)
}

struct Input<'a>(&'a [u8]);

impl Input<'_> {
    /// Reads the list of a schema's elements, in which each group is followed by its children.
    fn schema(&mut self) -> Option<usize> {
        // How many children each group that is still open has to come.
        let mut open: Vec<i64> = Vec::new();
        let mut depth = 0;
        for _ in 0..self.list()?.0 {
            let mut children = 0;
            self.fields(|input, id, kind| match (id, kind) {
                (NUM_CHILDREN, I32) => input.signed().map(|count| children = count),
                (NUM_CHILDREN, _) => None,
                _ => input.skip(kind, MAX_LEVELS),
            })?;
            if let Some(left) = open.last_mut() {
                *left -= 1;
            }
            open.push(children);
            while open.pop_if(|left| *left == 0).is_some() {}
            depth = depth.max(open.len());
        }
        open.is_empty().then_some(depth)
    }

    /// Reads a struct. `read` is given each field's id and type, and must consume its value.
    fn fields(&mut self, mut read: impl FnMut(&mut Self, i64, u8) -> Option<()>) -> Option<()> {
        let mut id = 0;
        loop {
            let header = self.byte()?;
            let kind = header & 0xf;
            id = match header >> 4 {
                _ if kind == STOP => return Some(()),
                0 => i16::try_from(self.signed()?).ok()?.into(),
                step => id + i64::from(step),
            };
            read(self, id, kind)?;
        }
    }

    /// Steps over a field's value.
    fn skip(&mut self, kind: u8, levels: usize) -> Option<()> {
        let below = levels.checked_sub(1)?;
        match kind {
            TRUE | FALSE => Some(()),
            BYTE => self.advance(1),
            I16 | I32 | I64 => self.unsigned().map(drop),
            DOUBLE => self.advance(8),
            BINARY => self.unsigned().and_then(|length| self.advance(length)),
            LIST => match self.list()? {
                // A field's boolean is in its header, but an item's takes a byte.
                (count, TRUE | FALSE) => self.advance(count),
                (count, kind) => (0..count).try_for_each(|_| self.skip(kind, below)),
            },
            STRUCT => self.fields(|input, _, kind| input.skip(kind, below)),
            _ => None,
        }
    }

    /// The number and the type of a list's items.
    fn list(&mut self) -> Option<(u64, u8)> {
        let header = self.byte()?;
        let count = if header >> 4 == 0xf { self.unsigned()? } else { u64::from(header >> 4) };
        Some((count, header & 0xf))
    }

    fn signed(&mut self) -> Option<i64> {
        self.unsigned().map(|zigzag| (zigzag >> 1) as i64 ^ -((zigzag & 1) as i64))
    }

    fn unsigned(&mut self) -> Option<u64> {
        let mut number = 0;
        for shift in (0..64).step_by(7) {
            let byte = self.byte()?;
            number |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Some(number);
            }
        }
        None
    }

    fn byte(&mut self) -> Option<u8> {
        self.0.split_off_first().copied()
    }

    fn advance(&mut self, length: u64) -> Option<()> {
        self.0 = self.0.get(usize::try_from(length).ok()?..)?;
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A footer with only a schema, whose elements have these numbers of children.
    fn footer(children: &[u8]) -> Vec<u8> {
        let elements = children.iter().flat_map(|count| [0x55, count * 2, STOP]);
        [0x29, (children.len() as u8) << 4 | STRUCT]
            .into_iter()
            .chain(elements)
            .chain([0])
            .collect()
    }

    #[test]
    fn depth_counts_the_groups_above_a_leaf() {
        assert_eq!(schema_depth(&footer(&[2, 0, 0])), Some(1));
        assert_eq!(schema_depth(&footer(&[2, 1, 1, 0, 1, 0])), Some(3));
    }

    #[test]
    fn counts_beyond_the_footer_are_refused() {
        assert_eq!(schema_depth(&footer(&[60, 0])), None);
        let two_billion_row_groups = [0x49, 0xfc, 0xff, 0xff, 0xff, 0xff, 0x07, 0, 0];
        assert_eq!(schema_depth(&two_billion_row_groups), None);
    }
}
