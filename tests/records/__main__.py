from tests.records import form_outlines, model_table, option_reference, public_names

for record in (form_outlines, model_table, option_reference, public_names):
    record.PATH.write_text(record.generate(), encoding="utf-8")
