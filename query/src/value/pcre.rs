//! Translates a pattern of MongoDB's PCRE for the `regex` crate, which reads some of them differently.

const HORIZONTAL_SPACE: &str =
    r"\t\x20\xA0\x{1680}\x{180E}\x{2000}-\x{200A}\x{202F}\x{205F}\x{3000}";
const VERTICAL_SPACE: &str = r"\n-\r\x85\x{2028}\x{2029}";

/// Fails with the reason if the crate would take the pattern for another.
pub(super) fn translate(mut rest: &str, has_comments: bool) -> Result<String, &'static str> {
    let mut translated = String::new();
    let mut after_repetition = false;
    while let Some(next) = take(&mut rest) {
        let mut repeats = matches!(next, '*' | '+' | '?');
        match next {
            '+' if after_repetition => return Err("possessive quantifiers are not supported"),
            '\\' => escape(&mut rest, false, &mut translated),
            '[' => class(&mut rest, &mut translated),
            '#' if has_comments => rest = rest.split_once('\n').map_or("", |(_, after)| after),
            // Any other brace is literal.
            '{' => {
                repeats = rest.split_once('}').is_some_and(|(counts, _)| is_repetition(counts));
                translated += if repeats { "{" } else { r"\{" };
                if repeats {
                    translated += take_through(&mut rest, "}");
                }
            }
            _ => translated.push(next),
        }
        after_repetition = repeats;
    }
    Ok(translated)
}

fn take(rest: &mut &str) -> Option<char> {
    let next = rest.chars().next()?;
    *rest = &rest[next.len_utf8()..];
    Some(next)
}

/// Takes all that is left if there is no `end`.
fn take_through<'a>(rest: &mut &'a str, end: &str) -> &'a str {
    let taken;
    (taken, *rest) = rest.split_at(rest.find(end).map_or(rest.len(), |at| at + end.len()));
    taken
}

fn is_repetition(counts: &str) -> bool {
    let (least, most) = counts.split_once(',').unwrap_or((counts, ""));
    !least.is_empty() && least.bytes().chain(most.bytes()).all(|byte| byte.is_ascii_digit())
}

/// Writes a character as its code point, so that it cannot be read as an operator or as space.
fn literal(letter: char, translated: &mut String) {
    *translated += &format!(r"\x{{{:X}}}", u32::from(letter));
}

/// Translates what follows a backslash. PCRE's `\d`, `\w`, `\s` and `\b` know only ASCII.
fn escape(rest: &mut &str, in_class: bool, translated: &mut String) {
    let Some(letter) = take(rest) else { return translated.push('\\') };
    match letter {
        'd' => *translated += "[0-9]",
        'D' => *translated += "[^0-9]",
        'w' => *translated += "[[:word:]]",
        'W' => *translated += "[[:^word:]]",
        's' => *translated += "[[:space:]]",
        'S' => *translated += "[[:^space:]]",
        'h' => translated.extend(["[", HORIZONTAL_SPACE, "]"]),
        'H' => translated.extend(["[^", HORIZONTAL_SPACE, "]"]),
        'v' => translated.extend(["[", VERTICAL_SPACE, "]"]),
        'V' => translated.extend(["[^", VERTICAL_SPACE, "]"]),
        'b' if in_class => literal('\x08', translated),
        'b' => *translated += r"(?-u:\b)",
        'B' if !in_class => *translated += r"(?-u:\B)",
        'Q' => {
            let quoted = take_through(rest, r"\E");
            let quoted = quoted.strip_suffix(r"\E").unwrap_or(quoted);
            quoted.chars().for_each(|letter| literal(letter, translated));
        }
        _ if !letter.is_ascii_alphanumeric() => literal(letter, translated),
        _ => {
            translated.extend(['\\', letter]);
            if matches!(letter, 'p' | 'P' | 'x') && rest.starts_with('{') {
                *translated += take_through(rest, "}");
            }
        }
    }
}

/// Translates a class after its `[`. PCRE's do not nest, have no set operators, and keep spaces.
fn class(rest: &mut &str, translated: &mut String) {
    translated.push('[');
    if rest.starts_with('^') {
        translated.extend(take(rest));
    }
    let (mut is_first, mut may_start_range) = (true, false);
    while let Some(next) = take(rest) {
        let is_range = next == '-' && may_start_range && !rest.starts_with(']');
        let ends_range = translated.ends_with('-');
        match next {
            ']' if !is_first => return translated.push(']'),
            '[' if is_named_class(rest) => translated.extend(["[", take_through(rest, "]")]),
            '\\' => escape(rest, true, translated),
            _ if is_range => translated.push('-'),
            _ => literal(next, translated),
        }
        (is_first, may_start_range) =
            (false, !is_range && !ends_range && !translated.ends_with(']'));
    }
}

/// Whether the text goes on as `[:alpha:]` does after its first bracket.
fn is_named_class(rest: &str) -> bool {
    let named = rest.strip_prefix(':').and_then(|rest| rest.split_once(":]"));
    named.is_some_and(|(name, _)| name.chars().all(|c| c == '^' || c.is_ascii_lowercase()))
}
