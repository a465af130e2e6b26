//! Text from users and hosts, made safe to show.

/// Whether a character can steer a terminal, or reorder or break the line that it stands in.
pub fn is_unsafe(character: char) -> bool {
    let is_direction_mark = matches!(
        character,
        '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}'
    );
    let is_line_separator = matches!(character, '\u{2028}' | '\u{2029}');
    character.is_control() || is_direction_mark || is_line_separator
}

fn escape(text: &str, keeps_lines: bool, escaped: impl Fn(char) -> String) -> String {
    let mut safe = String::with_capacity(text.len());
    for character in text.chars() {
        if is_unsafe(character) && !(keeps_lines && character == '\n') {
            safe += &escaped(character);
        } else {
            safe.push(character);
        }
    }
    safe
}

/// One line, with its unsafe characters written as escapes.
pub fn printable(text: &str) -> String {
    escape(text, false, |character| {
        character.escape_default().to_string()
    })
}

/// As [`printable`], for text of several lines.
pub fn printable_lines(text: &str) -> String {
    escape(text, true, |character| {
        character.escape_default().to_string()
    })
}

/// The same JSON value. An encoder escapes only the controls of ASCII.
pub fn printable_json(json: &str) -> String {
    escape(json, true, |character| {
        format!("\\u{:04x}", u32::from(character))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn controls_and_direction_marks_are_shown_and_not_obeyed() {
        assert_eq!(
            printable("a\u{1b}[2J\rµ\u{202e}\n"),
            "a\\u{1b}[2J\\rµ\\u{202e}\\n"
        );
    }

    #[test]
    fn printable_json_is_the_same_value() {
        let name = "\u{1b}\u{7f}\u{9b}\u{202e}\\\u{2028}µ";
        let json = printable_json(&serde_json::to_string(name).unwrap());
        assert!(!json.contains(is_unsafe));
        assert_eq!(serde_json::from_str::<String>(&json).unwrap(), name);
    }
}
