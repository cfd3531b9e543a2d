//! A collection's key space: the ordered byte strings that its chunks divide.
//!
//! A [`ShardKey`] puts each device-hour at one [`Point`], and a chunk is a [`KeyRange`] of points.
//! Storage is ordered by hour and then device, so a [`Region`] turns ranges of points into the
//! [`DeviceSet`] of each hour. Under `{deviceId: 1, timestamp: 1}`:
//!
//! ```text
//! range    from (b, 12:00) up to (d)
//! 11:00    the devices after b, up to d
//! 12:00    the devices from b, up to d
//! ```

mod device_set;
mod range;
mod region;
mod shard_key;

pub use device_set::DeviceSet;
pub use range::{KeyRange, Point};
pub use region::Region;
pub use shard_key::ShardKey;
pub(crate) use shard_key::{HOUR_LEN, split_hour};
