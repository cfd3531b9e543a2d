//! Only their owner can read data folders and backups.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use super::READING;
use crate::process::{Sonde, success};

fn open_to_all(path: &Path) {
    success(Command::new("chmod").args(["-R", "go+rX"]).arg(path).output().unwrap());
}

/// The paths in and of `folder` that group or others have any access to.
fn exposed(folder: &Path) -> Vec<String> {
    let mut find = Command::new("find");
    find.arg(folder).args(["-ignore_readdir_race", "-perm", "/077", "-printf", "./%P\n"]);
    success(find.output().unwrap()).lines().map(String::from).collect()
}

#[test]
fn a_new_an_older_and_a_restored_folder_and_a_backup_are_private() {
    let mut sonde = Sonde::start(&["--shards", "2"]);
    success(sonde.import("plant.readings", READING, &[]));
    sonde.ok(&["compact"]);
    assert_eq!(exposed(&sonde.data()), [""; 0]);

    // As earlier releases left it.
    sonde.stop("TERM");
    open_to_all(&sonde.data());
    sonde.restart();
    assert_eq!(exposed(&sonde.data()), [""; 0]);

    for (folder, words) in
        [("backup", &["backup", "backup"][..]), ("copy", &["restore", "backup", "--data", "copy"])]
    {
        fs::create_dir(sonde.path(folder)).unwrap();
        open_to_all(&sonde.path(folder));
        sonde.ok(words);
        assert_eq!(exposed(&sonde.path(folder)), [""; 0]);
    }
}

#[test]
fn what_is_not_the_nodes_keeps_its_mode() {
    let mut sonde = Sonde::new("127.0.0.1:0", &[]);
    fs::create_dir(sonde.data()).unwrap();
    fs::write(sonde.data().join("notes"), "").unwrap();
    open_to_all(&sonde.data());
    let mode = fs::metadata(sonde.data()).unwrap().permissions().mode();
    sonde.restart();
    assert_eq!(exposed(&sonde.data()), ["./", "./notes"]);
    assert_eq!(fs::metadata(sonde.data()).unwrap().permissions().mode(), mode);
}
