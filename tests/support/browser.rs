//! Headless Chromium, driven through chromedriver.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::process::{Child, Command};
use std::{env, thread};

use serde_json::{Value, json};
use tempfile::TempDir;
use ureq::Agent;

use crate::process::until;

const MISSING: &str = "chromium and chromedriver on PATH; `make test` installs them";
/// WebDriver's key for an element's id.
const ELEMENT: &str = "element-6066-11e4-a52e-4f735466cecf";

/// Both processes end when this is dropped.
pub struct Browser {
    agent: Agent,
    url: String,
    driver: Child,
    folder: TempDir,
}

impl Browser {
    pub fn start() -> Self {
        let path = env::var_os("PATH").unwrap_or_default();
        let binary = env::split_paths(&path).map(|it| it.join("chromium")).find(|it| it.is_file());
        let binary = binary.expect(MISSING);
        let folder = tempfile::tempdir().expect("a folder");
        let log = folder.path().join("log");
        let mut driver = Command::new("chromedriver");
        driver.env("TZ", "UTC").arg("--port=0").stdout(File::create(&log).expect("a log file"));
        let agent = Agent::config_builder().proxy(None).http_status_as_error(false).build().into();
        let driver = driver.spawn().expect(MISSING);
        let mut browser = Self { agent, url: String::new(), driver, folder };
        browser.url = until("chromedriver to start", || {
            let log = fs::read_to_string(&log).ok()?;
            let port = log.split_once("successfully on port ")?.1.split_once('.')?.0;
            Some(format!("http://127.0.0.1:{port}/session"))
        });

        let profile = format!("--user-data-dir={}", browser.folder.path().join("user").display());
        let mut flags = vec![
            "--headless",
            "--disable-gpu",
            "--disable-quic",
            "--no-first-run",
            "--disable-background-networking",
            "--disable-component-update",
            "--disable-sync",
            "--window-size=1280,900",
            &profile,
        ];
        // Its sandbox refuses root.
        if browser.folder.path().metadata().expect("the folder's owner").uid() == 0 {
            flags.push("--no-sandbox");
        }
        let wanted = json!({
            "acceptInsecureCerts": true,
            "goog:chromeOptions": {
                "binary": binary,
                "args": flags,
                "prefs": {"download.default_directory": browser.folder.path()},
            },
            "goog:loggingPrefs": {"browser": "SEVERE"},
        });
        let session = browser.call("", json!({"capabilities": {"alwaysMatch": wanted}}));
        browser.url += &format!("/{}", session["sessionId"].as_str().expect("a session"));
        browser
    }

    #[track_caller]
    fn call(&self, path: &str, body: Value) -> Value {
        let request = self.agent.post(format!("{}{path}", self.url));
        let mut response = request.send(body.to_string()).expect("chromedriver to answer");
        let text = response.body_mut().read_to_string().expect("an answer");
        assert!(response.status().is_success(), "{path} {body}: {text}");
        serde_json::from_str::<Value>(&text).expect("JSON")["value"].take()
    }

    pub fn open(&self, url: &str) {
        self.call("/url", json!({"url": url}));
    }

    pub fn back(&self) {
        self.call("/back", json!({}));
    }

    pub fn reload(&self) {
        self.call("/refresh", json!({}));
    }

    /// Gives the page a phone's screen, which takes touches.
    pub fn become_a_phone(&self) {
        let screen = json!({"width": 375, "height": 740, "deviceScaleFactor": 1, "mobile": true});
        self.call(
            "/goog/cdp/execute",
            json!({"cmd": "Emulation.setDeviceMetricsOverride", "params": screen}),
        );
    }

    /// The value of a JavaScript expression, in which `$` is the first match of `selector`.
    #[track_caller]
    pub fn evaluate(&self, selector: &str, expression: &str) -> Value {
        let script = format!("const $ = document.querySelector(arguments[0]); return {expression}");
        self.call("/execute/sync", json!({"script": script, "args": [selector]}))
    }

    /// Waits until an element shows all of `words`.
    #[track_caller]
    pub fn shows(&self, selector: &str, words: &[&str]) {
        until(&format!("{selector} to show {words:?}"), || {
            let text = self.evaluate(selector, "$?.innerText");
            words.iter().all(|word| text.as_str().is_some_and(|it| it.contains(word))).then_some(())
        });
    }

    #[track_caller]
    fn find(&self, selector: &str) -> String {
        until(selector, || self.evaluate(selector, "$")[ELEMENT].as_str().map(String::from))
    }

    #[track_caller]
    pub fn click(&self, selector: &str) {
        self.call(&format!("/element/{}/click", self.find(selector)), json!({}));
    }

    /// Types in place of what a box holds.
    #[track_caller]
    pub fn write(&self, selector: &str, text: &str) {
        let element = self.find(selector);
        self.call(&format!("/element/{element}/clear"), json!({}));
        self.call(&format!("/element/{element}/value"), json!({"text": text}));
    }

    /// Types into whatever has the focus.
    pub fn press(&self, keys: &str) {
        let strokes = keys
            .chars()
            .flat_map(|key| ["keyDown", "keyUp"].map(|way| json!({"type": way, "value": key})));
        let keyboard = json!({"type": "key", "id": "keyboard", "actions": Vec::from_iter(strokes)});
        self.call("/actions", json!({"actions": [keyboard]}));
    }

    /// Clicks on something that saves a file of this name, and returns the file.
    #[track_caller]
    pub fn download(&self, selector: &str, name: &str) -> Vec<u8> {
        let path = self.folder.path().join(name);
        self.click(selector);
        let saved = until(name, || fs::read(&path).ok().filter(|it| !it.is_empty()));
        fs::remove_file(path).expect("the download");
        saved
    }

    /// Drags a `mouse` or a `touch` from the middle of an element to the right.
    #[track_caller]
    pub fn drag(&self, pointer: &str, selector: &str, pixels: u32) {
        self.evaluate(selector, "$.scrollIntoView({block: 'center'})");
        let actions = json!([
            {"type": "pointerMove", "origin": {ELEMENT: self.find(selector)}, "x": 0, "y": 0},
            {"type": "pointerDown", "button": 0},
            {"type": "pointerMove", "origin": "pointer", "x": pixels, "y": 0},
            {"type": "pointerUp", "button": 0},
        ]);
        let kind = json!({"pointerType": pointer});
        let source =
            json!({"type": "pointer", "id": pointer, "parameters": kind, "actions": actions});
        self.call("/actions", json!({"actions": [source]}));
    }

    /// Exceptions, failed requests and breaches of the page's policy, since the last call.
    pub fn errors(&self) -> Vec<Value> {
        serde_json::from_value(self.call("/se/log", json!({"type": "browser"}))).expect("a log")
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        if thread::panicking() {
            let script =
                json!({"script": "return document.querySelector('main').innerText", "args": []});
            let page = self.agent.post(format!("{}/execute/sync", self.url));
            let page = page.send(script.to_string()).and_then(|it| it.into_body().read_to_string());
            eprintln!("The page shows: {page:?}");
        }
        // These fail only if it has already gone.
        let _ = self.agent.delete(&self.url).call();
        let _ = self.driver.kill();
        let _ = self.driver.wait();
    }
}
