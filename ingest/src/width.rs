//! Full-width digits and marks, as East Asian keyboards type them: `１２．５`.

use std::borrow::Cow;

/// Replaces full-width characters with their ASCII forms.
pub(crate) fn to_half_width(text: &str) -> Cow<'_, str> {
    let narrow = |mark: char| match mark {
        '！'..='～' => char::from((u32::from(mark) - 0xfee0) as u8),
        '\u{3000}' => ' ',
        _ => mark,
    };
    if text.is_ascii() { text.into() } else { text.chars().map(narrow).collect() }
}
