//! The file of `oneburst user import`: CSV as spreadsheets save it, with a row for each user.

use std::fmt::Display;
use std::io::Read;
use std::path::Path;
use std::str::FromStr;

use oneburst_appliance::named_files;
use oneburst_model::printable;

use super::input;
use crate::directory::new_user::{Name, NewUser};
use crate::{Error, Result};

const MOST_BYTES: u64 = 4 << 20;
const MOST_ROWS: usize = 2000;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Column {
    User,
    FullName,
    FirstName,
    LastName,
    Uid,
    Groups,
    Account,
    Shell,
    SshKey,
    Password,
}

/// Each column's headings, in lower case and with letters only.
const HEADINGS: [(Column, &[&str]); 10] = [
    (Column::User, &["user", "username", "login"]),
    (Column::FullName, &["fullname", "realname"]),
    (Column::FirstName, &["firstname", "givenname"]),
    (Column::LastName, &["lastname", "familyname", "surname"]),
    (Column::Uid, &["uid"]),
    (Column::Groups, &["groups", "group"]),
    (Column::Account, &["account"]),
    (Column::Shell, &["shell"]),
    (Column::SshKey, &["sshkey", "sshkeys", "key", "publickey", "sshpublickey"]),
    (Column::Password, &["password"]),
];

/// It holds passwords, and so has no `Debug`.
#[derive(Default, PartialEq)]
pub struct ClassList {
    pub users: Vec<NewUser>,
    /// For each user.
    pub rows: Vec<Row>,
    /// Each with the number of its row.
    pub problems: Vec<(usize, String)>,
    pub unread_columns: Vec<String>,
}

#[derive(PartialEq)]
pub struct Row {
    /// As a spreadsheet counts, with the headings in row 1.
    pub number: usize,
    pub password: Option<String>,
}

impl ClassList {
    pub fn load(path: &Path) -> Result<Self> {
        let source = named_files::input_name(path);
        let refuse = |problem: String| Error::Refused(format!("{source} {problem}"));
        let mut bytes = Vec::new();
        let read = named_files::open_input(path).and_then(|file| file.take(MOST_BYTES + 1).read_to_end(&mut bytes));
        if read.map_err(Error::on("read", &source))? as u64 > MOST_BYTES {
            return Err(refuse(format!("is larger than {} MiB", MOST_BYTES >> 20)));
        }
        let text =
            String::from_utf8(bytes).map_err(|_| refuse("is not UTF-8 text: save it as \"CSV UTF-8\"".to_owned()))?;
        Self::parse(&text).map_err(refuse)
    }

    fn parse(text: &str) -> Result<Self, String> {
        let text = text.trim_start_matches('\u{feff}');
        // Excel may name the delimiter in a line of its own. It is also the first that the headings have.
        let text = text.strip_prefix("sep=").and_then(|rest| rest.split_once('\n')).map_or(text, |(_, rest)| rest);
        let delimiter = text.trim_start().lines().next().and_then(|line| line.bytes().find(|it| b",;\t".contains(it)));
        let mut reader = csv::ReaderBuilder::new();
        reader.has_headers(false).flexible(true).trim(csv::Trim::All).delimiter(delimiter.unwrap_or(b','));
        let (mut list, mut columns) = (Self::default(), Vec::new());
        for (index, cells) in reader.from_reader(text.as_bytes()).into_records().enumerate() {
            let cells = cells.map_err(|error| format!("is not CSV: {error}"))?;
            if cells.iter().all(str::is_empty) {
                continue;
            } else if columns.is_empty() {
                columns = list.read_headings(&cells)?;
            } else if list.rows.len() + list.problems.len() == MOST_ROWS {
                return Err(format!("has more than {MOST_ROWS} users: split it"));
            } else if let Err(problem) = list.read_row(index + 1, &columns, &cells) {
                list.problems.push((index + 1, problem));
            }
        }
        if list.users.is_empty() && list.problems.is_empty() { Err("lists no user".to_owned()) } else { Ok(list) }
    }

    fn read_headings(&mut self, cells: &csv::StringRecord) -> Result<Vec<Option<Column>>, String> {
        let plain = |cell: &str| cell.to_lowercase().replace(|c: char| !c.is_alphabetic(), "");
        let known = |cell: &str| HEADINGS.iter().find(|(_, words)| words.contains(&&*plain(cell))).map(|it| it.0);
        // A list with both has people's names under `name`.
        let has_user = cells.iter().any(|cell| known(cell) == Some(Column::User));
        let of_name = if has_user { Column::FullName } else { Column::User };
        let columns: Vec<_> =
            cells.iter().map(|cell| known(cell).or((plain(cell) == "name").then_some(of_name))).collect();
        if !columns.contains(&Some(Column::User)) {
            return Err("must begin with a row of headings, one of which is `user`".to_owned());
        }
        for (index, (cell, column)) in cells.iter().zip(&columns).enumerate() {
            match column {
                None if !cell.is_empty() => self.unread_columns.push(printable(cell)),
                Some(_) if columns[..index].contains(column) => return Err(format!("has two columns for {cell:?}")),
                _ => {}
            }
        }
        Ok(columns)
    }

    fn read_row(&mut self, number: usize, columns: &[Option<Column>], cells: &csv::StringRecord) -> Result<(), String> {
        if cells.iter().skip(columns.len()).any(|cell| !cell.is_empty()) {
            return Err("it has more cells than there are headings; a cell with a comma needs quotes".to_owned());
        }
        let cell = |column| cells.get(columns.iter().position(|it| *it == Some(column))?).filter(|it| !it.is_empty());
        let in_parts = [Column::FirstName, Column::LastName].into_iter().filter_map(cell).collect::<Vec<_>>().join(" ");
        let full_name = cell(Column::FullName).or(Some(&*in_parts).filter(|name| !name.is_empty()));
        let groups = cell(Column::Groups).unwrap_or_default().split([',', ';', ' ']).filter(|group| !group.is_empty());
        let account =
            cell(Column::Account).map(|typed| Name::of_account(typed).map_err(|why| wrong("account", typed, why)));
        let ssh_keys =
            cell(Column::SshKey).map(input::keys_in).transpose().map_err(|why| format!("the SSH key {why}"))?;
        self.users.push(NewUser {
            name: value("user", cell(Column::User).ok_or("it names no user")?)?,
            full_name: full_name.map(|typed| value("full name", typed)).transpose()?,
            uid: cell(Column::Uid).map(|typed| value("uid", typed)).transpose()?,
            shell: cell(Column::Shell).map(|typed| value("shell", typed)).transpose()?,
            groups: groups.map(|typed| value("group", typed)).collect::<Result<_, _>>()?,
            account: account.transpose()?,
            ssh_keys: ssh_keys.unwrap_or_default(),
        });
        self.rows.push(Row { number, password: cell(Column::Password).map(str::to_owned) });
        Ok(())
    }
}

fn value<T: FromStr<Err: Display>>(what: &str, typed: &str) -> Result<T, String> {
    typed.parse().map_err(|why| wrong(what, typed, why))
}

fn wrong(what: &str, typed: &str, why: impl Display) -> String {
    format!("the {what} {:?}: {why}", printable(typed))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn each_spreadsheet_s_way_gives_the_same_users() {
        let clean = ClassList::parse("user,full_name,groups,uid\nada,Åda Example,a b,\nbo,,,2000\n").unwrap();
        assert_eq!((clean.users.len(), clean.users[0].groups.len(), &clean.problems[..]), (2, 2, &[][..]));
        for typed in [
            "\u{feff}User Name,Name,Group,UID\r\nada,\"Åda  Example\",\"a, b\",\r\n bo ,,, 2000\r\n,,,\r\n",
            "sep=;\r\nlogin;First name;Last name;groups;uid;\r\nada;Åda;Example;a,b\r\nbo;;;;2000;",
            "name\tFULL NAME\tgroups\tuid\rada\tÅda Example\ta;b\t\rbo\t\t\t2000",
        ] {
            assert!(ClassList::parse(typed).unwrap() == clean, "{typed}");
        }
    }

    #[test]
    fn every_wrong_row_is_named_and_so_is_a_column_that_is_not_read() {
        let list = ClassList::parse("user,uid,E-mail,key\nAda,,\nbo,7\n,2000\ncy,,,x\ndi,,,,more\nok\n").unwrap();
        let causes = [(2, "\"Ada\""), (3, "from 1000"), (4, "no user"), (5, "SSH key"), (6, "more cells")];
        assert_eq!(
            (list.problems.len(), list.users.len(), &list.unread_columns[..]),
            (5, 1, &["E-mail".to_owned()][..])
        );
        for ((row, problem), (expected_row, cause)) in list.problems.iter().zip(causes) {
            assert!(*row == expected_row && problem.contains(cause), "{row}: {problem}");
        }
        let too_many = format!("user\n{}", "a\n".repeat(MOST_ROWS + 1));
        for (text, cause) in
            [("ada,Ada", "headings"), ("user\n", "no user"), ("user,login", "two"), (&too_many, "split")]
        {
            assert!(ClassList::parse(text).err().unwrap().contains(cause), "{cause}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn no_row_is_dropped_in_silence(rows in prop::collection::vec("[a-zA-Z0-9é:][a-z0-9 ,;é]{0,12}", 1..9)) {
            let list = ClassList::parse(&format!("user,name,groups\n{}", rows.join("\r\n"))).unwrap();
            prop_assert_eq!(list.users.len() + list.problems.len(), rows.len());
        }
    }
}
