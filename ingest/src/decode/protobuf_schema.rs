//! Compiles Protobuf schemas: a registry's text, or the file that a user names.

use std::path::Path;

use prost_reflect::{DescriptorPool, FileDescriptor};
use protox::Compiler;
use protox::file::{ChainFileResolver, File, FileResolver, GoogleFileResolver};

pub(super) const MAX_SCHEMA_BYTES: usize = 1 << 20;
/// The parser recurses on nested messages and options.
const MAX_NESTING: usize = 32;
/// A registry's schema has no file name of its own.
const ROOT: &str = "schema-of-the-registry.proto";
/// Confluent's registry has this built in, so a schema imports it with no reference.
const CONFLUENT_META: (&str, &str) = (
    "confluent/meta.proto",
    r#"syntax = "proto3";
    package confluent;
    import "google/protobuf/descriptor.proto";
    message Meta { string doc = 1; map<string, string> params = 2; repeated string tags = 3; }
    extend google.protobuf.FileOptions { Meta file_meta = 1088; }
    extend google.protobuf.MessageOptions { Meta message_meta = 1088; }
    extend google.protobuf.FieldOptions { Meta field_meta = 1088; }
    extend google.protobuf.EnumOptions { Meta enum_meta = 1088; }
    extend google.protobuf.EnumValueOptions { Meta enum_value_meta = 1088; }"#,
);

/// Each file's name and its text. Imports reach nothing else, so a schema cannot read the disk.
struct Texts(Vec<(String, String)>);

impl FileResolver for Texts {
    fn open_file(&self, name: &str) -> Result<File, protox::Error> {
        let found = self.0.iter().find(|file| file.0 == name);
        File::from_source(name, &found.ok_or_else(|| protox::Error::file_not_found(name))?.1)
    }
}

/// `references` are the names and texts of the files that it imports, directly or not.
pub(super) fn compile(
    text: &str,
    references: &[(String, String)],
) -> Result<FileDescriptor, String> {
    let own = |(name, text): (&str, &str)| (name.into(), text.into());
    let files = [&[own((ROOT, text))], references, &[own(CONFLUENT_META)]].concat();
    files.iter().try_for_each(|(_, text)| check_limits(text))?;
    let mut resolver = ChainFileResolver::new();
    resolver.add(GoogleFileResolver::new());
    resolver.add(Texts(files));
    let mut compiler = Compiler::with_file_resolver(resolver);
    let invalid = |why: String| format!("invalid Protobuf schema: {why:.300}");
    compiler.open_file(ROOT).map_err(|error| invalid(error.to_string()))?;
    compiler.descriptor_pool().get_file_by_name(ROOT).ok_or_else(|| invalid("it is empty".into()))
}

/// Brackets in comments and strings do not count.
fn check_limits(text: &str) -> Result<(), String> {
    if text.len() > MAX_SCHEMA_BYTES {
        return Err("the Protobuf schema is over the limit of 1 MiB; divide it".into());
    }
    let (mut open, mut rest) = (Vec::new(), text);
    while let Some(at) = rest.find(['{', '}', '<', '>', '[', ']', '"', '\'', '/']) {
        let (mark, after) = rest[at..].split_at(1);
        let skip_to = |end: &str| after.split_once(end).map_or("", |(_, rest)| rest);
        rest = match mark {
            "/" if after.starts_with('/') => skip_to("\n"),
            "/" if after.starts_with('*') => after[1..].split_once("*/").map_or("", |it| it.1),
            "\"" | "'" => after_string(after, mark),
            _ => after,
        };
        match (open.last(), mark) {
            (_, "{" | "<" | "[") => open.push(mark),
            (Some(&"{"), "}") | (Some(&"<"), ">") | (Some(&"["), "]") => _ = open.pop(),
            _ => {}
        }
        if open.len() > MAX_NESTING {
            return Err(format!(
                "the Protobuf schema nests over {MAX_NESTING} levels deep; flatten it"
            ));
        }
    }
    Ok(())
}

/// What follows the string that `text` is the rest of.
fn after_string<'t>(text: &'t str, quote: &str) -> &'t str {
    let mut is_escaped = false;
    let end = text.find(|character: char| {
        let is_end = character == '\n' || !is_escaped && quote.starts_with(character);
        is_escaped = character == '\\' && !is_escaped;
        is_end
    });
    end.map_or("", |end| &text[end + 1..])
}

/// The encoded `FileDescriptorSet` for `--proto`: a file that `protoc --include_imports` wrote, or a
/// `.proto` file whose imports are in its folder.
pub fn descriptor_set(path: &Path) -> crate::Result<Vec<u8>> {
    let name = path.display().to_string();
    let bytes =
        std::fs::read(path).map_err(|cause| crate::Error::Read { name: name.clone(), cause })?;
    if DescriptorPool::decode(&bytes[..]).is_ok()
        || !path.extension().is_some_and(|it| it.eq_ignore_ascii_case("proto"))
    {
        return Ok(bytes);
    }
    let invalid = |why: String| crate::Error::Invalid(format!("cannot compile {name}: {why}"));
    check_limits(&String::from_utf8_lossy(&bytes)).map_err(invalid)?;
    let folder = path.parent().filter(|it| !it.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let compiled = Compiler::new([folder]).and_then(|mut compiler| {
        compiler.include_imports(true).open_file(path.file_name().unwrap_or_default())?;
        Ok(compiler.encode_file_descriptor_set())
    });
    compiled.map_err(|error| invalid(format!("{error:?}")))
}

#[cfg(test)]
mod tests {
    #[test]
    fn deep_options_are_refused_in_every_kind_of_bracket() {
        for level in ["a { ", "a < ", "a: [ { "] {
            let text = format!("option (o) = {{ {}", level.repeat(100_000));
            assert!(super::compile(&text, &[]).unwrap_err().contains("nests over"), "{level}");
        }
    }
}
