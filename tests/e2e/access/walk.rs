//! Every RPC, route and command, with no credentials and with too few rights. The RPCs come from
//! the descriptors and the others from the code that serves them, so a new one is walked too.

use std::fs;
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use prost::Message;
use prost_types::{DescriptorProto, FileDescriptorSet};
use serde_json::{Value, json};
use sonde::access::rules::{self, Rule};
use tonic::Code;

use super::{Guarded, READING, ROOT, password};
use sonde::access::Right;

const DESCRIPTORS: &str = concat!(env!("OUT_DIR"), "/descriptors.bin");

// What a stranger may do, and what a user with no rights may, are spelled out again here so that a
// slip in the product's table shows.
const OPEN: &str = "/health /ping /healthz /readyz hello isMaster ismaster ping buildInfo buildinfo saslStart \
    saslContinue authenticate logout endSessions connectionStatus";
const FOR_ANY_USER: &str = "ListAlerts ListCollections ListJobs ListSources SetPassword / /console/x/y \
    /v1/alerts /v1/collections /v1/jobs /query listDatabases getParameter isdbgrid refreshSessions killSessions \
    commitTransaction abortTransaction";

const USERS: &[(&str, &[&str])] = &[
    ("outsider", &["other=admin"]),
    ("reader", &["plant=read", "other=admin"]),
    ("writer", &["plant=write", "other=admin"]),
    ("owner", &["plant=admin"]),
    ("watcher", &["*=read"]),
    ("feeder", &["*=write", "plant=admin"]),
];

/// Who must be refused it when it names `plant`, and who has just enough. `None` is a stranger.
fn callers(name: &str, rule: Rule) -> (Vec<Option<&'static str>>, Option<&'static str>) {
    let is_in = |list: &str| list.split_whitespace().any(|it| it == name);
    assert_eq!(
        (rule == Rule::Open, rule == Rule::User),
        (is_in(OPEN), is_in(FOR_ANY_USER)),
        "{name}"
    );
    let (short, enough) = match rule {
        Rule::Open => return (vec![], None),
        Rule::User => return (vec![None], Some("outsider")),
        Rule::Database(Right::Read) => ("outsider", "reader"),
        Rule::Database(Right::Write) => ("reader", "writer"),
        Rule::Database(Right::Admin) => ("writer", "owner"),
        Rule::Cluster(Right::Read) => ("owner", "watcher"),
        Rule::Cluster(_) => ("feeder", "admin"),
    };
    (vec![None, Some(short)], Some(enough))
}

/// Sound enough to be refused for its caller alone.
fn request(message: &DescriptorProto) -> Value {
    let fields = message.field.iter().filter_map(|field| {
        let value = match field.name() {
            "collection" | "from" => "plant.readings",
            "database" => "plant",
            "into" => "plant.hourly",
            "name" => "hourly",
            "pipeline_json" => "[]",
            "documents_json" => READING,
            "filter_json" => r#"{"deviceId": "none"}"#,
            "update_json" => r#"{"$set": {"t": 2}}"#,
            _ => return None,
        };
        Some((field.name(), value))
    });
    fields.collect()
}

fn walk_rpcs(server: &Guarded) {
    let files = FileDescriptorSet::decode(&*fs::read(DESCRIPTORS).unwrap()).unwrap().file;
    let code = |user: Option<&str>, rpc: &str, request: &str| {
        let credentials =
            user.map(|user| BASE64_STANDARD.encode(format!("{user}:{}", password(user))));
        let header = credentials.map(|it| format!("authorization: Basic {it}"));
        let mut flags = vec!["-protoset", DESCRIPTORS, "-d", request];
        flags.extend(header.iter().flat_map(|header| ["-H", header.as_str()]));
        let output = server.grpcurl(&flags, rpc);
        match output.status.code().unwrap() {
            0 => Code::Ok,
            exit @ 64.. => Code::from_i32(exit - 64),
            _ => panic!("{rpc}: {}", String::from_utf8_lossy(&output.stderr)),
        }
    };
    let mut allowed = Vec::new();
    for service in files.iter().flat_map(|file| &file.service) {
        for method in &service.method {
            let rpc = format!("sonde.v1.{}/{}", service.name(), method.name());
            let mut messages = files.iter().flat_map(|file| &file.message_type);
            let input =
                messages.find(|it| method.input_type() == format!(".sonde.v1.{}", it.name()));
            let request = request(input.unwrap()).to_string();
            let (refused, enough) = callers(method.name(), rules::of_rpc(&rpc));
            for user in refused {
                let expected = user.map_or(Code::Unauthenticated, |_| Code::PermissionDenied);
                assert_eq!(code(user, &rpc, &request), expected, "{rpc} as {user:?}");
            }
            allowed.push((enough, rpc, request));
        }
    }
    assert!(allowed.len() > 35);
    // Last, since they change things. Other tests do what only an admin may, and set passwords.
    allowed.retain(|(user, rpc, _)| *user != Some("admin") && !rpc.ends_with("SetPassword"));
    for (user, rpc, request) in allowed {
        let code = code(user, &rpc, &request);
        assert!(![Code::Unauthenticated, Code::PermissionDenied].contains(&code), "{rpc}");
    }
}

/// The path of each `.route` in a folder of sources, with its parameters filled in.
fn routes(source: &Path) -> Vec<String> {
    if let Ok(entries) = fs::read_dir(source) {
        return entries.flat_map(|entry| routes(&entry.unwrap().path())).collect();
    }
    let fill = |segment| match segment {
        "{collection}" => "plant.readings",
        "{database}" => "plant",
        "{*file}" => "x/y",
        _ if str::starts_with(segment, '{') => "x",
        _ => segment,
    };
    let text = fs::read_to_string(source).unwrap_or_default();
    let paths = text.split(".route(").skip(1).map(|rest| rest.split('"').nth(1).unwrap());
    paths.map(|path| Vec::from_iter(path.split('/').map(fill)).join("/")).collect()
}

fn walk_routes(server: &Guarded) {
    let mut paths = routes(&Path::new(ROOT).join("src/http"));
    assert!(paths.contains(&"/v1/write/plant.readings".into()));
    paths.push("/no/such/route".into());
    for path in paths {
        let method = if server.curl(Some("admin"), "GET", &path).0 == 405 { "POST" } else { "GET" };
        let (refused, enough) = callers(&path, rules::of_route(method, &path));
        // InfluxDB's routes name their database in the query.
        let path =
            if path.ends_with("/write") { format!("{path}?db=plant&bucket=plant") } else { path };
        for user in refused {
            let (status, answer) = server.curl(user, method, &path);
            assert_eq!(status, user.map_or(401, |_| 403), "{path} as {user:?}: {answer}");
            assert_eq!(answer.contains("www-authenticate: Basic"), user.is_none());
        }
        let (status, answer) = server.curl(enough, method, &path);
        assert!(![401, 403].contains(&status), "{path}: {answer}");
    }
}

fn walk_commands(server: &Guarded) {
    let dispatch = fs::read_to_string(Path::new(ROOT).join("src/mongo/dispatch.rs")).unwrap();
    let arms = dispatch.lines().filter(|line| line.trim_start().starts_with(['"', '|']));
    let patterns = arms.filter_map(|arm| arm.split("=>").next());
    let names = patterns.flat_map(|pattern| pattern.split('"').skip(1).step_by(2));
    let steps = names.chain(["hello", "isMaster", "noSuchCommand"]).map(|name| {
        let (refused, enough) = callers(name, rules::of_command(name));
        json!({"name": name, "refused": refused, "enough": enough})
    });
    let steps: Vec<_> = steps.collect();
    assert!(steps.len() > 50);
    server.pymongo("Walk", &steps.into());
}

#[test]
fn every_rpc_route_and_command_refuses_strangers_and_too_few_rights() {
    let server = Guarded::start(USERS);
    server.sonde.ok(&[
        "job",
        "create",
        "hourly",
        "--from",
        "plant.readings",
        "--into",
        "plant.hourly",
    ]);
    server.sonde.ok(&["alert", "create", "hourly", "--from", "plant.readings", "--silent", "1h"]);
    walk_rpcs(&server);
    walk_routes(&server);
    walk_commands(&server);
}
