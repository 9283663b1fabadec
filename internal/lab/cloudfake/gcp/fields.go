package gcp

import "strings"

// selection is a parsed "fields" parameter, such as a,b(c,d). A nil one selects everything.
type selection map[string]selection

// partial returns the fields of body that were asked for, and no others.
func partial(body object, fields string) (object, *failure) {
	wanted, rest := parseSelection(fields)
	if rest != "" || strings.Count(fields, "(") != strings.Count(fields, ")") {
		return nil, invalid("fields", fields)
	}
	return wanted.of(body), nil
}

func parseSelection(text string) (selection, string) {
	wanted := selection{}
	for more := true; more; text, more = strings.CutPrefix(text, ",") {
		end := strings.IndexAny(text+",", ",()")
		name := text[:end]
		wanted[name], text = nil, text[end:]
		if inner, ok := strings.CutPrefix(text, "("); ok {
			wanted[name], text = parseSelection(inner)
			text = strings.TrimPrefix(text, ")")
		}
	}
	return wanted, text
}

func (s selection) of(whole object) object {
	if s == nil {
		return whole
	}
	part := object{}
	for name, inner := range s {
		switch value := whole[name].(type) {
		case nil:
		case object:
			part[name] = inner.of(value)
		case []object:
			items := make([]object, len(value))
			for i, item := range value {
				items[i] = inner.of(item)
			}
			part[name] = items
		default:
			part[name] = value
		}
	}
	return part
}
