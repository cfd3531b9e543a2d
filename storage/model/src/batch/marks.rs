//! Marks: hidden leaves that say how a row meets others with its device and time.
//!
//! They travel and rest in columns like any field, so a flush, a compaction and a chunk's move all
//! carry them along. No query sees them.

use std::fmt;
use std::str::FromStr;

use super::{Batch, Field, Kind, Leaf, Path, Presence};

/// The top-level field that holds a reading's [`Origin`] in an export, so that an import restores it.
pub const ORIGIN_FIELD: &str = "$sondeOrigin";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Mark {
    /// The row replaces all older ones. It has no cell.
    ReplacesAll,
    /// The row replaces the older ones that did not come with the import that its cell names.
    ReplacesOthers,
    /// The cell names the replacing import that the row came with.
    Import,
    /// These three are the parts of an [`Origin`].
    Partition,
    Offset,
    Item,
}

impl Mark {
    pub fn field(self) -> Field {
        Field { path: Path::default(), kind: Kind::Mark(self) }
    }
}

/// A reading's place in a broker. It tells apart equal readings that take their time from there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Origin {
    /// A hash of the topic's name in the upper half, and the partition's number in the lower.
    partition: i64,
    offset: i64,
    /// Its place among its message's readings.
    item: i64,
}

impl Origin {
    /// The first reading of a message.
    pub fn new(topic: &str, partition: i32, offset: i64) -> Self {
        let topic = i64::from(crc32fast::hash(topic.as_bytes()));
        Self { partition: topic << 32 | i64::from(partition as u32), offset, item: 0 }
    }

    /// The reading that comes `items` later in the same message.
    pub fn after(self, items: u32) -> Self {
        Self { item: self.item.wrapping_add(items.into()), ..self }
    }

    pub fn marks(self) -> [(Mark, i64); 3] {
        [(Mark::Partition, self.partition), (Mark::Offset, self.offset), (Mark::Item, self.item)]
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}/{}/{}", self.partition, self.offset, self.item)
    }
}

impl FromStr for Origin {
    type Err = std::num::ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut parts = text.splitn(3, '/');
        let mut next = || parts.next().unwrap_or_default();
        let partition = u64::from_str_radix(next(), 16)? as i64;
        Ok(Self { partition, offset: next().parse()?, item: next().parse()? })
    }
}

/// Which of the older rows with its device and time a row replaces.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Replaces {
    #[default]
    Nothing,
    /// All but those of this import, so that a file's own ties do not replace each other.
    OtherThan(i64),
    All,
}

impl Replaces {
    /// What is replaced by the two together.
    pub fn and(self, other: Self) -> Self {
        match (self, other) {
            (Self::Nothing, only) | (only, Self::Nothing) => only,
            _ if self == other => self,
            _ => Self::All,
        }
    }

    pub fn includes(self, older: &Marks) -> bool {
        match self {
            Self::Nothing => false,
            Self::OtherThan(import) => older.import != Some(import),
            Self::All => true,
        }
    }
}

/// All the marks of one row.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Marks {
    pub replaces: Replaces,
    pub import: Option<i64>,
    pub origin: Option<Origin>,
}

impl Marks {
    fn cells(self) -> impl Iterator<Item = (Mark, i64)> {
        let replaces = match self.replaces {
            Replaces::Nothing => None,
            Replaces::OtherThan(import) => Some((Mark::ReplacesOthers, import)),
            Replaces::All => Some((Mark::ReplacesAll, 0)),
        };
        let import = self.import.map(|import| (Mark::Import, import));
        replaces.into_iter().chain(import).chain(self.origin.into_iter().flat_map(Origin::marks))
    }
}

impl Batch {
    /// Makes each row replace all older readings with its device and time.
    pub fn into_replacements(self) -> Self {
        self.mark_all(Marks { replaces: Replaces::All, ..Marks::default() })
    }

    /// Makes each row replace the older readings with its device and time, but not those of other
    /// batches that are given the same `import`, a random number.
    pub fn into_replacing_import(self, import: i64) -> Self {
        let replaces = Replaces::OtherThan(import);
        self.mark_all(Marks { replaces, import: Some(import), origin: None })
    }

    /// No row may have these marks yet.
    fn mark_all(mut self, marks: Marks) -> Self {
        for (mark, cell) in marks.cells() {
            let id = self.find_or_add(mark.field());
            let len = self.len();
            self.shapes.iter_mut().for_each(|shape| shape.push(id));
            let column = &mut self.columns[id as usize];
            if column.field.kind.has_cells() {
                (column.cells, column.rows) = (vec![cell; len], Presence::all(len));
            }
        }
        self
    }

    /// The row's place in a broker, if it took its time from there.
    pub fn origin(&self, row: usize) -> Option<Origin> {
        self.marks(row).origin
    }

    pub(super) fn marks(&self, row: usize) -> Marks {
        let mut marks = Marks::default();
        let mut origin = Origin { partition: 0, offset: 0, item: 0 };
        for &id in &self.shapes[self.shape[row] as usize] {
            let column = &self.columns[id as usize];
            let Kind::Mark(mark) = column.field.kind else { continue };
            let cell = column.cell(row).unwrap_or(0);
            match mark {
                Mark::ReplacesAll => marks.replaces = Replaces::All,
                Mark::ReplacesOthers => marks.replaces = Replaces::OtherThan(cell),
                Mark::Import => marks.import = Some(cell),
                Mark::Partition => origin.partition = cell,
                Mark::Offset => origin.offset = cell,
                Mark::Item => origin.item = cell,
            }
            if matches!(mark, Mark::Partition | Mark::Offset | Mark::Item) {
                marks.origin = Some(origin);
            }
        }
        marks
    }

    /// A row with the values of `row` and exactly these marks. It is added if need be.
    pub(super) fn with_marks(&mut self, row: usize, marks: Marks) -> usize {
        if self.marks(row) == marks {
            return row;
        }
        let mut leaves: Vec<Leaf> = self.leaves(row);
        leaves.extend(marks.cells().map(|(mark, cell)| (self.find_or_add(mark.field()), cell)));
        self.push_leaves(row, &leaves)
    }
}
