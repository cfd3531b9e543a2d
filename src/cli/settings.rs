//! Gives `serve` the flags that its command line lacks, from `SONDE_*` variables and then a file.
//!
//! Each setting becomes one more argument, so clap checks it exactly as it would the flag, and a
//! new flag needs nothing here.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, anyhow, bail};
use clap::error::{ContextKind, ErrorKind};
use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Command, Parser};
use toml::de::{DeTable, DeValue};

use super::{output, process};

const SERVE: &str = "serve";
const CONFIG: &str = "config";
/// clap's exit code for a mistake in the arguments.
const EXIT_CODE: i32 = 2;

struct Setting {
    values: Vec<OsString>,
    /// The variable, or the file and line.
    origin: String,
}

/// By the flag's name.
type Settings = BTreeMap<String, Setting>;

/// Like [`Parser::parse`], it ends the process at a mistake.
pub fn parse<Arguments: Parser>() -> Arguments {
    let mut words: Vec<_> = env::args_os().collect();
    let command = Arguments::command();
    // A missing flag may yet be in a variable or the file. Any other mistake is final.
    if let Err(error) = command.clone().try_get_matches_from(&words)
        && error.kind() != ErrorKind::MissingRequiredArgument
    {
        error.exit();
    }
    let given = command.clone().ignore_errors(true).get_matches_from(&words);
    let Some((serve, given)) = command.find_subcommand(SERVE).zip(given.subcommand_matches(SERVE))
    else {
        return Arguments::parse_from(words);
    };
    let settings = gather(serve, given, &mut words).unwrap_or_else(|error| {
        output::note(&format!("error: {error:#}"));
        process::exit(EXIT_CODE)
    });
    Arguments::try_parse_from(words).unwrap_or_else(|error| {
        // Printing fails only if stderr is closed.
        let _ = error.print();
        let blamed = blamed_flags(&error);
        let is_missing = error.kind() == ErrorKind::MissingRequiredArgument;
        for (name, Setting { origin, .. }) in &settings {
            if is_missing || blamed.contains(name) {
                output::note(&format!("note: --{name} is set by {origin}"));
            }
        }
        process::exit(EXIT_CODE)
    })
}

/// Appends the settings to `words`, and returns those that it did.
fn gather(serve: &Command, given: &ArgMatches, words: &mut Vec<OsString>) -> Result<Settings> {
    let path = given.get_one::<PathBuf>(CONFIG).cloned();
    let path = path.or_else(|| variable(CONFIG)?.values.pop().map(PathBuf::from));
    let mut in_file = path.map(|path| read(&path, serve)).transpose()?.unwrap_or_default();
    let mut settings = Settings::new();
    for (name, flag) in flags(serve) {
        let source = given.value_source(flag.get_id().as_str());
        if source.is_some_and(|source| source != ValueSource::DefaultValue) {
            continue;
        }
        let Some(setting) = variable(name).or(in_file.remove(name)) else { continue };
        let before = words.len();
        for value in &setting.values {
            let mut word = OsString::from(format!("--{name}"));
            if flag.get_action().takes_values() {
                word.push("=");
                word.push(value);
            } else if !is_on(value).with_context(|| setting.origin.clone())? {
                continue;
            }
            words.push(word);
        }
        if words.len() > before {
            settings.insert(name.into(), setting);
        }
    }
    Ok(settings)
}

fn flags(serve: &Command) -> impl Iterator<Item = (&str, &Arg)> {
    let named = serve.get_arguments().filter_map(|flag| Some((flag.get_long()?, flag)));
    named.filter(|(name, _)| *name != CONFIG)
}

/// A flag's `SONDE_*` variable. An empty one counts as unset, as templates often leave it so.
fn variable(flag: &str) -> Option<Setting> {
    let origin = format!("SONDE_{}", flag.to_uppercase().replace('-', "_"));
    let value = env::var_os(&origin).filter(|value| !value.is_empty())?;
    Some(Setting { values: vec![value], origin })
}

fn is_on(value: &OsString) -> Result<bool> {
    match value.to_string_lossy().to_lowercase().as_str() {
        "true" | "1" | "yes" | "on" => Ok(true),
        "false" | "0" | "no" | "off" => Ok(false),
        other => bail!("{other:?} is neither on nor off; write true or false"),
    }
}

fn read(path: &Path, serve: &Command) -> Result<Settings> {
    let file = path.display();
    let text = fs::read_to_string(path).with_context(|| format!("cannot read --config {file}"))?;
    let table = DeTable::parse(&text).map_err(|why| anyhow!("{file}: {why}"))?.into_inner();
    let mut settings = Settings::new();
    for (key, value) in &table {
        let line = text.bytes().take(key.span().start).filter(|&byte| byte == b'\n').count() + 1;
        let origin = format!("{file}, line {line}");
        let key = &**key.get_ref();
        let Some((_, flag)) = flags(serve).find(|(name, _)| *name == key) else {
            let known = Vec::from_iter(flags(serve).map(|(name, _)| name)).join(", ");
            bail!(
                "{origin}: the key {key:?} is unknown. The keys, under no [heading], are {known}"
            );
        };
        let values = match (value.get_ref(), flag.get_action()) {
            (DeValue::Array(items), ArgAction::Append) => {
                items.iter().map(|item| as_argument(item.get_ref())).collect()
            }
            (single, _) => as_argument(single).map(|value| vec![value]),
        };
        let values = values.with_context(|| {
            format!("{origin}: {key} takes text in quotes, a whole number, true or false")
        })?;
        settings.insert(key.into(), Setting { values, origin });
    }
    Ok(settings)
}

fn as_argument(value: &DeValue<'_>) -> Option<OsString> {
    let text = match value {
        DeValue::String(text) => text.to_string(),
        DeValue::Integer(it) => i128::from_str_radix(it.as_str(), it.radix()).ok()?.to_string(),
        DeValue::Boolean(is_on) => is_on.to_string(),
        _ => return None,
    };
    Some(text.into())
}

/// The flags that an error is about. clap writes each like `--memory <SIZE>`.
fn blamed_flags(error: &clap::Error) -> Vec<String> {
    let named = [ContextKind::InvalidArg, ContextKind::PriorArg].map(|kind| error.get(kind));
    let text = Vec::from_iter(named.into_iter().flatten().map(ToString::to_string)).join(" ");
    text.split([' ', ',']).filter_map(|word| word.strip_prefix("--")).map(Into::into).collect()
}
