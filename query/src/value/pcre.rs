//! Respells a pattern of MongoDB's PCRE for the `regex` crate, which reads some of them differently.

const HORIZONTAL_SPACE: &str =
    r"\t\x20\xA0\x{1680}\x{180E}\x{2000}-\x{200A}\x{202F}\x{205F}\x{3000}";
const VERTICAL_SPACE: &str = r"\n-\r\x85\x{2028}\x{2029}";

/// Fails with the reason if the crate would take the pattern for another.
pub(super) fn respell(pattern: &str, has_comments: bool) -> Result<String, &'static str> {
    let (mut respelled, mut rest, mut after_repetition) = (String::new(), pattern, false);
    while let Some(next) = take(&mut rest) {
        let mut repeats = matches!(next, '*' | '+' | '?');
        match next {
            '+' if after_repetition => return Err("possessive quantifiers are not supported"),
            '\\' => escape(&mut rest, false, &mut respelled),
            '[' => class(&mut rest, &mut respelled),
            '#' if has_comments => rest = rest.split_once('\n').map_or("", |(_, after)| after),
            // Any other brace is literal.
            '{' => {
                repeats = rest.split_once('}').is_some_and(|(counts, _)| is_repetition(counts));
                respelled += if repeats { "{" } else { r"\{" };
                if repeats {
                    respelled += take_through(&mut rest, "}");
                }
            }
            _ => respelled.push(next),
        }
        after_repetition = repeats;
    }
    Ok(respelled)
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

/// By its number, so that neither an operator nor the `x` option can claim it.
fn literal(letter: char, respelled: &mut String) {
    *respelled += &format!(r"\x{{{:X}}}", u32::from(letter));
}

/// What follows a backslash. PCRE's `\d`, `\w`, `\s` and `\b` know only ASCII.
fn escape(rest: &mut &str, in_class: bool, respelled: &mut String) {
    let Some(letter) = take(rest) else { return respelled.push('\\') };
    match letter {
        'd' => *respelled += "[0-9]",
        'D' => *respelled += "[^0-9]",
        'w' => *respelled += "[[:word:]]",
        'W' => *respelled += "[[:^word:]]",
        's' => *respelled += "[[:space:]]",
        'S' => *respelled += "[[:^space:]]",
        'h' => respelled.extend(["[", HORIZONTAL_SPACE, "]"]),
        'H' => respelled.extend(["[^", HORIZONTAL_SPACE, "]"]),
        'v' => respelled.extend(["[", VERTICAL_SPACE, "]"]),
        'V' => respelled.extend(["[^", VERTICAL_SPACE, "]"]),
        'b' if in_class => literal('\x08', respelled),
        'b' => *respelled += r"(?-u:\b)",
        'B' if !in_class => *respelled += r"(?-u:\B)",
        'Q' => {
            let quoted = take_through(rest, r"\E");
            let quoted = quoted.strip_suffix(r"\E").unwrap_or(quoted);
            quoted.chars().for_each(|letter| literal(letter, respelled));
        }
        _ if !letter.is_ascii_alphanumeric() => literal(letter, respelled),
        _ => {
            respelled.extend(['\\', letter]);
            if matches!(letter, 'p' | 'P' | 'x') && rest.starts_with('{') {
                *respelled += take_through(rest, "}");
            }
        }
    }
}

/// What follows a `[`. PCRE's classes do not nest, have no set operators, and keep their spaces.
fn class(rest: &mut &str, respelled: &mut String) {
    respelled.push('[');
    if rest.starts_with('^') {
        respelled.extend(take(rest));
    }
    let (mut is_first, mut may_start_range) = (true, false);
    while let Some(next) = take(rest) {
        let is_range = next == '-' && may_start_range && !rest.starts_with(']');
        let ends_range = respelled.ends_with('-');
        match next {
            ']' if !is_first => return respelled.push(']'),
            '[' if is_named_class(rest) => respelled.extend(["[", take_through(rest, "]")]),
            '\\' => escape(rest, true, respelled),
            _ if is_range => respelled.push('-'),
            _ => literal(next, respelled),
        }
        (is_first, may_start_range) =
            (false, !is_range && !ends_range && !respelled.ends_with(']'));
    }
}

/// Whether the text goes on as `[:alpha:]` does after its first bracket.
fn is_named_class(rest: &str) -> bool {
    let named = rest.strip_prefix(':').and_then(|rest| rest.split_once(":]"));
    named.is_some_and(|(name, _)| name.chars().all(|c| c == '^' || c.is_ascii_lowercase()))
}
