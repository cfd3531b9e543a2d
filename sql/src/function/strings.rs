//! The functions of text that DataFusion lacks, or whose results could take any amount of memory.

use super::forms;
use crate::error::{Result, refuse};

/// A batch has thousands of such results at once.
const MAX_BYTES: usize = 16 << 10;

forms! {
    "repeat" (Text(ref text), Integer(times)) -> Text = text.repeat(count(times, text.len())?);
    "replace" (Text(ref text), Text(ref old), Text(ref new)) -> Text = replace(text, old, new)?;
    "like_escape" (Text(ref pattern), Text(ref escape)) -> Text = with_backslashes(pattern, escape)?;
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

fn replace(text: &str, old: &str, new: &str) -> Result<String> {
    if old.is_empty() {
        return Ok(text.into());
    }
    count(text.matches(old).count() as i64, new.len().saturating_sub(old.len()))?;
    Ok(text.replace(old, new))
}

/// A pattern of `LIKE`, with the backslash as its escape character.
fn with_backslashes(pattern: &str, escape: &str) -> Result<String> {
    if escape.chars().count() > 1 {
        refuse!(INVALID_PARAMETER_VALUE, "the ESCAPE of a LIKE must be empty or one character");
    }
    let (mut respelled, mut rest) = (String::new(), pattern.chars());
    while let Some(character) = rest.next() {
        match character {
            _ if escape.starts_with(character) => {
                respelled.extend(['\\'].into_iter().chain(rest.next()))
            }
            '\\' => respelled += "\\\\",
            _ => respelled.push(character),
        }
    }
    Ok(respelled)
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
