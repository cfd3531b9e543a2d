//! Tells apart the local times that happen twice as the clocks go back, by their order in a file.

use foldhash::HashMap;
use sonde_model::Batch;

/// Where a device is in the repeated hour. Its second pass begins when its local time turns back.
struct DeviceState {
    /// The first instant of its last local time.
    last: i64,
    is_second_pass: bool,
    /// The file has its newest rows first.
    is_falling: bool,
    /// It reports more than once a pass, so the same time again is the same reading.
    is_dense: bool,
}

#[derive(Default)]
pub(super) struct RepeatedHour {
    devices: HashMap<Vec<u8>, DeviceState>,
}

impl RepeatedHour {
    /// `None` if the order does not tell. `so_far` has the rows before this one.
    pub(super) fn choose(
        &mut self,
        device: Vec<u8>,
        (earlier, later): (i64, i64),
        so_far: &Batch,
    ) -> Option<i64> {
        let shift = later - earlier;
        let known = self.devices.get_mut(&device);
        let Some(state) = known.filter(|it| it.last.abs_diff(earlier) <= shift as u64) else {
            let mut rows = (0..so_far.len()).rev().map(|row| so_far.identity(row));
            let before = rows.find(|row| row.0 == device).map(|row| row.1);
            let is_falling = before.is_some_and(|before| before > later);
            let first = if is_falling { later } else { earlier };
            let is_dense = before.is_some_and(|before| before.abs_diff(first) < shift as u64);
            let state = DeviceState { last: earlier, is_second_pass: false, is_falling, is_dense };
            self.devices.insert(device, state);
            return Some(first);
        };
        let step = (earlier - state.last) * if state.is_falling { -1 } else { 1 };
        if step < 0 && state.is_second_pass {
            return None;
        }
        state.is_second_pass |= step < 0 || (step == 0 && !state.is_dense);
        (state.last, state.is_dense) = (earlier, state.is_dense || step != 0);
        Some(if state.is_second_pass == state.is_falling { earlier } else { later })
    }
}
