//! The functions of text whose results could take any amount of memory.

use super::forms;
use crate::error::{Result, refuse};

/// A batch has thousands of such results at once.
const MAX_BYTES: usize = 16 << 10;

forms! {
    "repeat" (Text(ref text), Integer(times)) -> Text = text.repeat(count(times, text.len())?);
    "lpad" (Text(ref text), Integer(length)) -> Text = pad(text, length, " ")?.concat();
    "lpad" (Text(ref text), Integer(length), Text(ref fill)) -> Text = pad(text, length, fill)?.concat();
    "rpad" (Text(ref text), Integer(length)) -> Text = reversed(pad(text, length, " ")?);
    "rpad" (Text(ref text), Integer(length), Text(ref fill)) -> Text = reversed(pad(text, length, fill)?);
}

fn count(times: i64, bytes: usize) -> Result<usize> {
    let times = usize::try_from(times).unwrap_or(0);
    if times.saturating_mul(bytes) > MAX_BYTES {
        refuse!(PROGRAM_LIMIT_EXCEEDED, "requested length too large; at most {MAX_BYTES} bytes");
    }
    Ok(times)
}

/// The filling, and the text cut to the length.
fn pad(text: &str, length: i64, fill: &str) -> Result<[String; 2]> {
    let length = count(length, 1)?;
    let missing = length.saturating_sub(text.chars().count());
    Ok([fill.chars().cycle().take(missing).collect(), text.chars().take(length).collect()])
}

fn reversed([filling, text]: [String; 2]) -> String {
    text + &filling
}
