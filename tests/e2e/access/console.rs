//! The console, for a user who may read only one database.

use super::{Guarded, password};
use crate::browser::Browser;

#[test]
fn a_reader_sees_the_chunks_of_their_own_database() {
    let server = Guarded::start(&[("reader", &["plant=read"])]);
    let secret = String::from_iter(form_urlencoded::byte_serialize(password("reader").as_bytes()));
    let browser = Browser::start();
    let address =
        format!("https://reader:{}@{}/", secret.replace('+', "%20"), server.sonde.http_address());
    browser.open(&format!("{address}#chunks"));
    browser.shows("#chunks-page", &["plant.readings", "Shard 0", "1 chunk"]);
    assert_eq!(browser.evaluate("select[name=collection]", "$.length"), 1);
    browser.click("nav a[href='#overview']");
    browser.shows("#overview-page", &["needs the right to read every database"]);
}
