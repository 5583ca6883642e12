//! Which clients may connect, by address or by name.

use std::net::IpAddr;

use super::names;
use crate::{Settings, Value};

#[derive(Clone, Debug, Default)]
pub(crate) struct IpFilter(Vec<Rule>);

#[derive(Clone, Debug)]
struct Rule {
    allows: bool,
    subject: Subject,
}

#[derive(Clone, Debug)]
enum Subject {
    Address(regex::Regex),
    Name(regex::Regex),
    ThisHost,
}

impl Rule {
    fn parse(text: &str) -> Option<Self> {
        let text = text.to_lowercase();
        let [verdict, kind, pattern] = text.splitn(3, ':').map(str::trim).collect::<Vec<_>>()[..]
        else {
            return None;
        };
        // Anything else, such as a subnet, would never match, and so would deny nobody.
        let is_plain = |c: char| c.is_alphanumeric() || "*?.:-_".contains(c);
        if pattern.is_empty() || !pattern.chars().all(is_plain) {
            return None;
        }
        let whole = match pattern.parse::<IpAddr>() {
            Ok(address) => regex::escape(&address.to_canonical().to_string()),
            Err(_) => regex::escape(pattern).replace(r"\*", ".*").replace(r"\?", "."),
        };
        let whole = regex::Regex::new(&format!("^{whole}$")).ok()?;
        let subject = match (kind, pattern) {
            ("ip", _) => Subject::Address(whole),
            ("name", "localhost") => Subject::ThisHost,
            ("name", _) => Subject::Name(whole),
            _ => return None,
        };
        ["allow", "deny"].contains(&verdict).then_some(Self { allows: verdict == "allow", subject })
    }
}

impl Value for IpFilter {
    fn parse(text: &str) -> Result<Self, String> {
        let rules = text.split(',').map(str::trim).filter(|rule| !rule.is_empty());
        let rule = |text| {
            Rule::parse(text).ok_or_else(|| {
                format!(
                    "rules such as `allow:ip:10.0.*` or `deny:name:*.example.com`, not `{text}`"
                )
            })
        };
        rules.map(rule).collect::<Result<_, _>>().map(Self)
    }
}

impl IpFilter {
    pub(crate) fn configure(settings: &mut Settings) -> Self {
        let on: bool = settings.key("ipFilter", "Whether to apply `ipFilterRules`.").or("false");
        let help = "`<allow or deny>:<ip or name>:<pattern>`, with commas between rules and `*` \
            and `?` as wildcards. The first match decides, and no match admits. A name counts only \
            if it resolves back to the client's address.";
        let rules: Option<Self> = settings.key("ipFilterRules", help).optional("none");
        let (key, remedy) = ("ipFilterRules", "end the rules with `deny:ip:*`");
        match rules {
            Some(rules) if on => {
                if rules.0.iter().all(|rule| rule.allows) {
                    settings.warn(key, "admits everyone", remedy);
                }
                return rules;
            }
            Some(_) => settings.warn(key, "is not applied", "add `ipFilter = true`"),
            None if on && !settings.is_set(key) => {
                settings.error(key, "is required with `ipFilter`", "add the rules");
            }
            None => {}
        }
        Self::default()
    }

    /// `local` is the address that the client reached.
    pub(crate) async fn admits(&self, client: IpAddr, local: IpAddr) -> bool {
        let (client, mut name) = (client.to_canonical(), None);
        for Rule { allows, subject } in &self.0 {
            let matches = match subject {
                Subject::Address(pattern) => pattern.is_match(&client.to_string()),
                Subject::ThisHost => client.is_loopback() || client == local.to_canonical(),
                Subject::Name(pattern) => {
                    if name.is_none() {
                        name = Some(names::of_peer(client).await.to_lowercase());
                    }
                    name.as_ref().is_some_and(|name| pattern.is_match(name))
                }
            };
            if matches {
                return *allows;
            }
        }
        true
    }
}
